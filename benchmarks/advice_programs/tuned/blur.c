/* A vertical blur that walks both of its buffers by columns. One fix cures both.
 * expect remedy: Exchange the loops
 */
#include "../driver.h"

int width = 6000, height = 5000;
static uint8_t *source, *blurred;

static void prepare(void)
{
	source = malloc(width * height);
	blurred = calloc(width, height);
	for (int i = 0; i < width * height; i++)
		source[i] = next_random();
}

static void blur(uint8_t *out, const uint8_t *in, int w, int h)
{
	static const int kernel[] = {1, 4, 6, 4, 1};

#if AFTER
	for (int y = 2; y < h - 2; y++)
		for (int x = 0; x < w; x++) {
#else
	for (int x = 0; x < w; x++)
		for (int y = 2; y < h - 2; y++) {
#endif
			int sum = 8;

			for (int tap = 0; tap < 5; tap++)
				sum += in[(y + tap - 2) * w + x] * kernel[tap]; // expect: sparse_lines
			out[y * w + x] = sum >> 4; // expect: sparse_lines
		}
}

static uint64_t pass(void)
{
	blur(blurred, source, width, height);
	return blurred[9 * width + 9];
}
