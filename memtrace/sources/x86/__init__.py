"""Turning x86-64 code into the timer's recipes. Importing this loads iced-x86."""
