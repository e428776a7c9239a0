"""What all op families share: registration, launching and the device's properties."""
