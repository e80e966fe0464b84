/* sharing STRIDE [atomic]: two threads on two CPUs count for a second, STRIDE bytes apart. */
#include <pthread.h>
#include <sched.h>

#include "region.h"

static char counters[256] __attribute__((aligned(128)));
static long stride, is_atomic;

static void *count(void *number)
{
	volatile long *counter = (long *)(counters + stride * (long)number);
	cpu_set_t allowed, own;
	long seen = 0;

	CHECK(!sched_getaffinity(0, sizeof(allowed), &allowed));
	CPU_ZERO(&own);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed) && seen++ == (long)number)
			CPU_SET(cpu, &own);
	CHECK(!sched_setaffinity(0, sizeof(own), &own));
	if (is_atomic)
		for (;;)
			__atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
	for (;;)
		++*counter;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	stride = atol(argv[1]);
	is_atomic = argc > 2;
	printf("%p\n", counters);
	for (long number = 0; number < 2; number++)
		CHECK(!pthread_create(&thread, NULL, count, (void *)number));
	sleep(1);
	return 0;
}
