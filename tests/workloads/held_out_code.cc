/* Application-like code that the estimate of waiting is not fitted on. Keep it out of any tuning. */
#include <algorithm>
#include <cmath>
#include <set>

#include "on_demand_heap.h"

static u64 position;

struct Vertex {
	u32 edges[10], distance, visits, spare[4];
};

static void random_graph(void)
{
	for (u64 i = 0; i < count_of<Vertex>(); i++)
		for (u32 &edge : items<Vertex>()[i].edges)
			edge = pick(count_of<Vertex>());
}

CALLED bool relax(Vertex &vertex, u32 distance)
{
	if ((vertex.distance ^ distance) % 3)
		return false;
	vertex.distance = distance, vertex.visits++;
	return true;
}

static inline u64 expand_vertex(void)
{
	Vertex &vertex = random_item<Vertex>();
	u64 relaxed = 0;

	for (u64 edge = 2 + pick(5); edge--;)
		relaxed += relax(items<Vertex>()[vertex.edges[edge]], next_random() >> 40);
	return relaxed;
}

struct Word {
	char text[24];
	u64 count;
};

CALLED u64 hash_text(const char *text, u64 length)
{
	u64 hash = 14695981039346656037ULL;

	while (length--)
		hash = (hash ^ (unsigned char)*text++) * 1099511628211ULL;
	return hash ^ hash >> 32;
}

static inline u64 count_word(void)
{
	u64 text[2] = {next_random(), next_random()}, length = 6 + pick(10);
	Word &word = items<Word>()[hash_text((char *)text, length) % count_of<Word>()];

	if (memcmp(word.text, text, length))
		memcpy(word.text, text, length);
	return word.count++;
}

struct Expression {
	Expression *left, *right;
	u64 operation, value;
};

static void random_expressions(void)
{
	for (u64 i = 0; i < count_of<Expression>(); i++)
		items<Expression>()[i] = {&random_item<Expression>(), &random_item<Expression>(), seed, i};
}

CALLED u64 evaluate(Expression *node, int depth)
{
	if (!depth)
		return node->value;
	switch ((node->operation ^ next_random()) % 3) {
	case 0: return evaluate(node->left, depth - 1) + evaluate(node->right, depth - 1);
	case 1: return evaluate(node->left, depth - 1) * 3;
	default: return ~evaluate(node->right, depth - 1);
	}
}

static inline u64 evaluate_expression(void)
{
	return evaluate(&random_item<Expression>(), 4);
}

struct Bucket {
	double tokens, refilled, spare[2];
};

static void zeros(void)
{
	memset(data, 0, bytes);
}

CALLED u64 limit_rate(void)
{
	Bucket &bucket = random_item<Bucket>();
	double now = ++position;

	bucket.tokens = std::min(bucket.tokens + (now - bucket.refilled) / 100, 5.0);
	bucket.refilled = now;
	return bucket.tokens * std::log(now + bucket.tokens) + std::exp(bucket.tokens);
}

struct Packet {
	u32 words[64];
};

CALLED u64 verify_packet(void)
{
	Packet &packet = random_item<Packet>();
	u64 low = 1, high = 0;

	for (u32 word : packet.words)
		low = (low + word) % 65521, high += low;
	return high;
}

static std::set<u32> *books;

static void fill_books(void)
{
	books = new std::set<u32>[bytes / 2048];
	for (u64 book = 0; book < bytes / 2048; book++)
		while (books[book].size() < 40)
			books[book].insert(pick(1000));
}

CALLED u64 sum_best_prices(void)
{
	auto &book = books[pick(bytes / 2048)];
	u64 total = 0, levels = 0;

	for (auto at = book.upper_bound(pick(800)); at != book.end() && levels < 6; ++at, levels++)
		total += *at;
	return total;
}

struct Object {
	u64 references, size, spare[4];
};

CALLED void retain(Object &object)
{
	object.references++;
}

CALLED void release(Object &object)
{
	if (--object.references == 0)
		object.size = 0;
}

static inline u64 assign_reference(void)
{
	static Object *held[32];
	Object *&slot = held[pick(32)];

	if (slot)
		release(*slot);
	retain(*(slot = &random_item<Object>()));
	return slot->size;
}

CALLED u64 sort_sample(void)
{
	u32 sample[12];

	for (u32 &value : sample)
		value = random_item<u32>() ^ seed;
	std::sort(sample, sample + 12);
	return sample[6];
}

struct Row {
	u64 region, amount, spare[10];
};

CALLED bool matches(const Row &row)
{
	return (row.region ^ next_random()) % 8 == 0;
}

static inline u64 scan_row(void)
{
	position = position + 1 < count_of<Row>() ? position + 1 : 0;
	return matches(items<Row>()[position]) ? items<Row>()[position].amount / (seed | 1) : 0;
}

/* Looks up a batch of keys, after it has prefetched all of them. */
CALLED u64 join_batch(void)
{
	Word *batch[16];
	u64 total = 0;

	for (Word *&word : batch)
		__builtin_prefetch(word = &random_item<Word>());
	for (Word *word : batch)
		total += hash_text(word->text, 8);
	return total;
}

CALLED u64 route(void)
{
	u64 address = next_random(), entry = 0;

	for (int level = 0; level < 4; level++, address >>= 12) {
		entry = items<u32>()[(entry + address) & (count_of<u32>() - 1)];
		if ((entry ^ address >> 9) % 4 == 0)
			break;
	}
	return entry;
}

CALLED u64 parse_request(void)
{
	char text[32];

	snprintf(text, sizeof(text), "%lu", pick(1UL << 30) + (1UL << 30));
	Row &row = items<Row>()[strtoul(text, NULL, 10) % count_of<Row>()];

	return row.amount & 1 ? row.spare[9]++ : random_item<Row>().region;
}

static const struct loop loops[] = {
	{"graph_search", random_graph, repeat<expand_vertex>},
	{"word_count", random_bytes, repeat<count_word>},
	{"tree_interpreter", random_expressions, repeat<evaluate_expression>},
	{"rate_limiter", zeros, repeat<limit_rate>},
	{"checksums", random_bytes, repeat<verify_packet>},
	{"order_book", fill_books, repeat<sum_best_prices>},
	{"reference_counts", random_bytes, repeat<assign_reference>},
	{"sampled_median", random_bytes, repeat<sort_sample>},
	{"table_scan", random_bytes, repeat<scan_row>},
	{"batched_join", random_bytes, repeat<join_batch>},
	{"routing_table", random_bytes, repeat<route>},
	{"request_parser", random_bytes, repeat<parse_request>},
	{NULL},
};

int main(int argc, char **argv)
{
	return serve(loops, argc, argv);
}
