/* Scores the local alignment of two DNA sequences, and fills the table column by column.
 * expect remedy: Exchange the loops
 */
#include "../driver.h"

int read_length = 5000, gene_length = 3000;
static char *read_bases, *gene_bases;
static int *scores;

static char *random_bases(int length)
{
	char *bases = malloc(length);

	for (int i = 0; i < length; i++)
		bases[i] = "ACGT"[next_random() % 4];
	return bases;
}

static void prepare(void)
{
	read_bases = random_bases(read_length);
	gene_bases = random_bases(gene_length);
	scores = calloc((size_t)read_length * gene_length, sizeof(*scores));
}

static int max(int a, int b)
{
	return a > b ? a : b;
}

static uint64_t pass(void)
{
	int rows = read_length, columns = gene_length, best = 0;
	int (*table)[columns] = (void *)scores;

#if AFTER
	for (int r = 1; r < rows; r++)
		for (int g = 1; g < columns; g++) {
#else
	for (int g = 1; g < columns; g++)
		for (int r = 1; r < rows; r++) {
#endif
			int match = 3 * (read_bases[r] == gene_bases[g]) - 1;
			int paired = table[r - 1][g - 1] + match; // expect: sparse_lines
			int gap = max(table[r - 1][g], table[r][g - 1]) - 2; // expect: sparse_lines
			int score = max(max(paired, 0), gap);

			table[r][g] = score; // expect: sparse_lines
			best = max(best, score);
		}
	return best;
}
