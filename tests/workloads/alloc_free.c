/* alloc_free KB ROUNDS [thread]: holds 75M, then allocates, fills and frees a block of KB kilobytes
 * and a hundred small ones, ROUNDS times, in the main thread or in another. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static long size, rounds;
static void *volatile blocks[150];

static void *work(void *unused)
{
	for (int i = 0; i < 150; i++)
		blocks[i] = malloc(512 << 10);
	while (rounds--) {
		for (int i = 0; i <= 100; i++)
			blocks[i] = memset(malloc(i ? 8 * i : size), 1, i ? 8 * i : size);
		for (int i = 0; i <= 100; i++)
			free(blocks[i]);
	}
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	size = atol(argv[1]) << 10;
	rounds = atol(argv[2]);
	if (argc > 3)
		return pthread_create(&thread, NULL, work, NULL) || pthread_join(thread, NULL);
	return work(NULL) != NULL;
}
