"""The settings with their defaults, and building objects from them."""
