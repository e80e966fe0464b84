"""Safe reading and writing of files, for a tool that runs as root in other users' directories."""
