"""What joins a plugin to the contract inside a component."""
