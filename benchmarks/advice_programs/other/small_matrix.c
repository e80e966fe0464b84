/* Walks down the columns of a matrix that fits the L1 cache. The chain of additions is the limit. */
#include "../driver.h"

int size = 50;
static double matrix[50 * 50];

static void prepare(void)
{
	for (int i = 0; i < size * size; i++)
		matrix[i] = next_random() % 8;
}

static uint64_t pass(void)
{
	double total = 0;

	for (int round = 0; round < 5000; round++)
		for (int column = 0; column < size; column++)
			for (int row = 0; row < size; row++)
				total += matrix[row * size + column];
	return total;
}
