"""The heat map: samples counted by address and time, and arranged in bands."""
