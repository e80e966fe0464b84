/* Transposes a matrix. Exchanging the loops would only move the problem to the other matrix.
 * expect remedy: in tiles
 */
#include "../driver.h"

#define TILE 32

int size = 4000;
static double *in, *out;

static void prepare(void)
{
	in = malloc(sizeof(*in) * size * size);
	out = malloc(sizeof(*out) * size * size);
	for (int i = 0; i < size * size; i++)
		in[i] = i;
}

static uint64_t pass(void)
{
	size_t n = size;
#if AFTER
	for (size_t top = 0; top < n; top += TILE)
		for (size_t left = 0; left < n; left += TILE)
			for (size_t i = top; i < top + TILE && i < n; i++)
				for (size_t j = left; j < left + TILE && j < n; j++)
					out[i * n + j] = in[j * n + i];
#else
	for (size_t i = 0; i < n; i++)
		for (size_t j = 0; j < n; j++)
			out[i * n + j] = in[j * n + i]; // expect: sparse_lines
#endif
	return out[n + 5];
}
