"""Jobs that are written in a database transaction, and sent once it has committed."""
