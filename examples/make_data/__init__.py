"""Makes the data that the examples train on."""
