/* Spends its time entering the kernel, to write one byte at a time. */
#include <fcntl.h>
#include <unistd.h>

#include "../driver.h"

static int sink;

static void prepare(void) { sink = open("/dev/null", O_WRONLY); }

static uint64_t pass(void)
{
	uint64_t written = 0;

	for (int i = 0; i < 100000; i++)
		written += write(sink, "x", 1);
	return written;
}
