"""What the commands share: options, input, output and access to the store."""
