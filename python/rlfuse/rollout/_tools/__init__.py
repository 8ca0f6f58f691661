"""Tools that the model calls, served over MCP."""
