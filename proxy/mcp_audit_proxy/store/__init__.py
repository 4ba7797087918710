"""Plain rows in a database. Queries are written once; each database's differences sit in its module."""
