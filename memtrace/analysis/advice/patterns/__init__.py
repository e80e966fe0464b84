"""The findings that follow from how instructions walk memory, and whose fix is a change of code.

`accesses` gathers what is known of each hot instruction. Each other module turns some of those into
one kind of finding, and `finder` runs them in order, so that one cause gets one finding.
"""
