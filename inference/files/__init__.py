"""What every saved file is made of: JSON values and arrays, in a container, written whole."""
