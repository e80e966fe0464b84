"""The processes being profiled: launching or finding them, and attaching perf events to them.

controller.py ties the other modules together for a Capture.
"""
