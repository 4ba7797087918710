"""Reading the log back: queries, verification and export."""
