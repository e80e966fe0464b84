"""The data of the heat map: samples counted by address and time, and arranged into bands."""
