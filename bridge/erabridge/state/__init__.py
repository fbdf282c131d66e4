"""What the bridge keeps between its runs. Nothing here is touched until a task or a login needs it."""
