"""The request fields and reply parts that several APIs share."""
