// The textbook matrix product, whose inner loop goes down a column of the second matrix.
// expect remedy: Exchange the loops
#include <array>

#include "../driver.h"

constexpr int N = 1200, ROWS = 40;
static std::array<std::array<float, N>, N> a, b, product;

static void prepare()
{
	for (int i = 0; i < N; i++)
		for (int j = 0; j < N; j++)
			a[i][j] = next_random() % 4, b[i][j] = next_random() % 4;
}

static uint64_t pass()
{
	for (int i = 0; i < ROWS; i++) {
		product[i].fill(0);
#if AFTER
		for (int k = 0; k < N; k++)
			for (int j = 0; j < N; j++)
#else
		for (int j = 0; j < N; j++)
			for (int k = 0; k < N; k++)
#endif
				product[i][j] += a[i][k] * b[k][j]; // expect: sparse_lines
	}
	return product[next_random() % ROWS][next_random() % N];
}
