/* random_reads THREADS SECONDS: each thread makes dependent reads all over one table of 256 MB. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORDS (1UL << 25)

static unsigned long *table;

static void *read_for_ever(void *seed)
{
	for (unsigned long state = (unsigned long)seed; state;)
		state = state * 6364136223846793005 + 1 + table[state >> 39];
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	table = memset(malloc(WORDS * sizeof(*table)), 1, WORDS * sizeof(*table));
	for (long seed = atol(argv[1]); seed; seed--)
		pthread_create(&thread, NULL, read_for_ever, (void *)seed);
	return sleep(atoi(argv[2]));
}
