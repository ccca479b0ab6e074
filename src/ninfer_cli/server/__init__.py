"""HTTP: one module a protocol, each translating to and from one request type."""
