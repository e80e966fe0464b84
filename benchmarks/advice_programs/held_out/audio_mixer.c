/* Mixes 48 tracks of 1024 samples. All tracks have their current sample in the same cache set. */
#include "../driver.h"

#define SAMPLES 1024
#define MAX_TRACKS 48
#define PADDING (AFTER ? 16 : 0)

int track_count = MAX_TRACKS;
static int32_t tracks[MAX_TRACKS][SAMPLES + PADDING], volume[MAX_TRACKS];
int16_t output[SAMPLES];

static void prepare(void)
{
	for (int t = 0; t < track_count; t++) {
		volume[t] = next_random() % 256;
		for (int s = 0; s < SAMPLES; s++)
			tracks[t][s] = (int16_t)next_random();
	}
}

static void mix_block(void)
{
	for (int s = 0; s < SAMPLES; s++) {
		int32_t sum = 0;

		for (int t = 0; t < track_count; t++)
			sum += tracks[t][s] * volume[t]; // expect: cache_conflicts
		output[s] = sum >> 14;
	}
}

static uint64_t pass(void)
{
	uint64_t level = 0;

	for (int block = 0; block < 600; block++) {
		volume[block % track_count] ^= 1;
		mix_block();
		level += abs(output[block]);
	}
	return level;
}
