"""The HTTP APIs, each translating to and from one request type."""
