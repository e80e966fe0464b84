// Distributes padded records into buckets by their key, as one round of a radix sort does.
#include <vector>

#include "../driver.h"

struct Record {
#if AFTER
	double score;
	long long owner;
	int key;
	short region;
	bool is_active;
#else
	int key;
	long long owner;
	short region;
	double score;
	bool is_active;
#endif
};

static std::vector<Record> records(3'000'000), sorted(records.size());

static void prepare()
{
	for (Record &record : records)
		record.key = next_random() % 100;
}

static uint64_t pass()
{
	size_t starts[101] = {};
	for (const Record &record : records)
		starts[record.key + 1]++; // expect: struct_padding
	for (int key = 0; key < 100; key++)
		starts[key + 1] += starts[key];
	for (const Record &record : records)
		sorted[starts[record.key]++] = record; // expect: struct_padding
	return sorted[sorted.size() / 3].key;
}
