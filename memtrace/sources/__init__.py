"""The planners, which turn the sampling options into the perf events to open.

model/sources.py lists the sources. Each names a planner that returns a Plan, which capture/
then carries out. choose.py picks the source. The timer's planner is in timer/.
"""
