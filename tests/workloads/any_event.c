/* For LD_PRELOAD: opens a dummy in place of each perf event, so that perf goes on to print the
 * attrs of all its events on a machine that has none of them; and tells perf that the CPU is
 * from $CPU_VENDOR, by which it chooses between PEBS and IBS. */
#include <dlfcn.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#define VENDOR_LENGTH 12

/* perf keeps a copy of "vendor,family,model,stepping". */
char *strdup(const char *text)
{
	char *copy = strndup(text, strlen(text));

	if (copy && (!strncmp(text, "GenuineIntel,", 13) || !strncmp(text, "AuthenticAMD,", 13)))
		memcpy(copy, getenv("CPU_VENDOR"), VENDOR_LENGTH);
	return copy;
}

long syscall(long number, ...)
{
	long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
	struct perf_event_attr dummy = {
		.type = PERF_TYPE_SOFTWARE,
		.size = PERF_ATTR_SIZE_VER0,
		.config = PERF_COUNT_SW_DUMMY,
		.exclude_kernel = 1,
	};
	long args[6];
	va_list list;

	va_start(list, number);
	for (int i = 0; i < 6; i++)
		args[i] = va_arg(list, long);
	va_end(list);
	if (number == SYS_perf_event_open)
		args[0] = (long)&dummy;
	return real(number, args[0], args[1], args[2], args[3], args[4], args[5]);
}
