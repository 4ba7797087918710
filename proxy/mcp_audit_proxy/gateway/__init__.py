"""The one path of a call: admit, record, forward, record, release."""
