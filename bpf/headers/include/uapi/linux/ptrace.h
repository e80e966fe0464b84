/* bcc includes this header; memtrace needs nothing from it. */
