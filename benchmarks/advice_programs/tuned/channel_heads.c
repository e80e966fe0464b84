/* Polls the header of each of 320 buffers of 4096 bytes. That is 20 KB of data, in one cache set. */
#include "../driver.h"

#define CHANNELS 320
#define ROW (4096 + (AFTER ? 64 : 0))

static uint32_t (*buffers)[ROW / 4];

static void prepare(void)
{
	buffers = aligned_alloc(4096, CHANNELS * 8192);
	for (int channel = 0; channel < CHANNELS; channel++)
		buffers[channel][0] = channel;
}

static uint64_t pass(void)
{
	uint64_t total = 0;

	for (uint32_t round = 0; round < 40000; round++)
		for (int channel = 0; channel < CHANNELS; channel++)
			total += buffers[channel][0] ^= round; // expect: cache_conflicts
	return total;
}
