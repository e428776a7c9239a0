"""Looking rows up in a table, and the gradient of the table."""
