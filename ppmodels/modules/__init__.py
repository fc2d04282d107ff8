"""What `Module` finds out about a torch module, and how it runs one."""
