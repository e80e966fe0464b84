/* A group-by over random keys, as a data frame does it. The inner loop has a wide stride, but it
 * runs once, because the frame has one column. There is no matrix whose loops could be exchanged.
 * also present: missing_prefetch
 */
#include "../driver.h"

#define ROWS 4000000
#define GROUPS 8000

long columns = 1, column_stride = GROUPS;
static double values[ROWS], sums[GROUPS];
static uint32_t labels[ROWS];

static void prepare(void)
{
	for (int row = 0; row < ROWS; row++)
		labels[row] = next_random() % GROUPS, values[row] = row % 7;
}

static uint64_t pass(void)
{
	for (long row = 0; row < ROWS; row++)
		for (long column = 0; column < columns; column++)
			sums[column * column_stride + labels[row]] += values[column * ROWS + row];
	return sums[1];
}
