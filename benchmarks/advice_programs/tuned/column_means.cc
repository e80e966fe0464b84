// Sums each column of a table whose rows are separate vectors.
// expect remedy: Exchange the loops
#include <vector>

#include "../driver.h"

static std::vector<std::vector<float>> table;

static void prepare()
{
	table.assign(6000, std::vector<float>(3000));
	for (auto &row : table)
		for (float &cell : row)
			cell = next_random() % 16;
}

static uint64_t pass()
{
	size_t rows = table.size(), columns = table[0].size();
	std::vector<float> sums(columns);
#if AFTER
	for (size_t r = 0; r < rows; r++)
		for (size_t c = 0; c < columns; c++)
			sums[c] += table[r][c];
#else
	for (size_t c = 0; c < columns; c++)
		for (size_t r = 0; r < rows; r++)
			sums[c] += table[r][c]; // expect: sparse_lines
#endif
	return sums[7] + sums[columns - 1];
}
