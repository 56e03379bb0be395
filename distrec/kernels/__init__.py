"""The operations whose implementation depends on the device."""
