"""The web pages. They ask `evidence` what the command line asks it, and show only what their viewer may see."""
