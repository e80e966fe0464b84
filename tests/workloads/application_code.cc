/* Code of the kinds that services have, with calls, unpredictable branches and stores between its
 * misses. The estimate of waiting is fitted on these. */
#include <algorithm>
#include <map>
#include <unordered_map>

#include "on_demand_heap.h"

static u64 position;

/* Work with one unpredictable branch in each round. */
CALLED u64 branchy_work(u64 value, int rounds)
{
	for (int round = 0; round < rounds; round++) {
		value = value * 6364136223846793005ULL + 1442695040888963407ULL;
		if (value >> 63) {
			value ^= value >> 17;
			asm volatile("");
		}
	}
	return value;
}

/* Work that a core does several instructions of in each cycle. */
CALLED u64 parallel_work(u64 value, int rounds)
{
	u64 a = value, b = value + 1, c = value + 2, d = value + 3;

	for (int round = 0; round < rounds; round++)
		a += b ^ round, b ^= c + 5, c += d >> 3, d ^= a << 1;
	return a + b + c + d;
}

CALLED u64 serial_work(u64 value, int rounds)
{
	for (int round = 0; round < rounds; round++)
		value = value * 0x9e3779b97f4a7c15ULL + (value >> 9);
	return value;
}

template <u64 (*work)(u64, int), int rounds> CALLED u64 load_then(void)
{
	return work(random_item<u64>() ^ seed, rounds);
}

template <u64 (*work)(u64, int), int rounds> CALLED u64 chained_through(void)
{
	return seed = work(random_item<u64>() ^ seed, rounds) | 1;
}

template <int rounds> static inline u64 prefetched(void)
{
	static u64 *queue[8];
	u64 *&slot = queue[position++ % 8], value = slot ? *slot : 0;

	slot = &random_item<u64>();
	__builtin_prefetch(slot);
	return branchy_work(value ^ seed, rounds);
}

template <int rounds> static inline u64 prefetched_inline(void)
{
	static u64 *queue[16], value;
	u64 *&slot = queue[position++ % 16];

	value += slot ? *slot : 0;
	slot = &random_item<u64>();
	__builtin_prefetch(slot);
	for (int round = 0; round < rounds; round++)
		value = (value ^ value >> 11) * 0x9e3779b97f4a7c15ULL;
	return value;
}

static std::unordered_map<u64, u64> *sessions;

static void fill_sessions(void)
{
	sessions = new std::unordered_map<u64, u64>(bytes / 48);
	for (u64 key = 0; key < bytes / 48; key++)
		(*sessions)[key * 0x9e3779b97f4a7c15ULL >> 8] = key;
}

CALLED u64 touch_session(void)
{
	return ++sessions->find(pick(bytes / 48) * 0x9e3779b97f4a7c15ULL >> 8)->second;
}

static std::map<u64, u64> *indexes;

static void fill_indexes(void)
{
	indexes = new std::map<u64, u64>[bytes / 4096];
	for (int key = 0; key < 80; key++)
		for (u64 index = 0; index < bytes / 4096; index++)
			indexes[index][next_random() >> 1] = key;
}

CALLED u64 search_index(void)
{
	auto &index = indexes[pick(bytes / 4096)];
	auto found = index.lower_bound(next_random() >> 1);

	return found == index.end() ? 0 : found->second;
}

struct Shape {
	double size = 2, spare[6];
	virtual double area() { return size * size; }
};
struct Circle : Shape {
	double area() override { return size * size * 3.14159; }
};
struct Ring : Shape {
	double area() override { return (size += 1e-9) / 3; }
};

static void fill_shapes(void)
{
	for (u64 i = 0; i < count_of<Shape>(); i++) {
		u64 kind = pick(3);

		sink = (u64)(kind == 0 ? new Shape : kind == 1 ? (Shape *)new Circle : new Ring);
	}
}

static inline u64 measure_shape(void)
{
	return random_item<Shape>().area();
}

struct Account {
	long balance, limit, transfers, spare[5];
};

CALLED bool withdraw(Account &account, long amount)
{
	account.transfers++;
	if ((account.balance ^ amount) % 4 == 0)
		return false;
	account.balance -= amount;
	return true;
}

CALLED void deposit(Account &account, long amount)
{
	account.balance += amount;
}

static inline u64 transfer(void)
{
	long amount = next_random() % 256;

	if (withdraw(random_item<Account>(), amount))
		deposit(random_item<Account>(), amount);
	return amount;
}

struct CacheEntry {
	CacheEntry *newer, *older;
	u64 hits, spare[5];
};

static void link_entries(void)
{
	u64 count = count_of<CacheEntry>();
	CacheEntry *all = items<CacheEntry>();

	link_blocks(data, bytes, sizeof(CacheEntry));
	for (u64 i = 0; i < count; i++)
		all[i].newer->older = &all[i];
}

CALLED u64 move_to_front(void)
{
	CacheEntry *head = items<CacheEntry>(), *entry = head + 1 + pick(count_of<CacheEntry>() - 1);

	entry->older->newer = entry->newer, entry->newer->older = entry->older;
	entry->older = head->older, entry->newer = head;
	head->older->newer = entry, head->older = entry;
	return entry->hits++;
}

struct Name {
	char text[32];
};

static void fill_names(void)
{
	for (u64 i = 0; i < count_of<Name>(); i++)
		for (int at = 0; at < 32; at++)
			items<Name>()[i].text[at] = at < 20 ? 'a' + pick(4) : 0;
}

CALLED u64 compare_names(void)
{
	if (strcmp(random_item<Name>().text, random_item<Name>().text) < 0)
		return serial_work(seed, 2);
	return 0;
}

CALLED u64 format_name(void)
{
	char line[80];

	return snprintf(line, sizeof(line), "%s=%d", random_item<Name>().text, (int)(seed >> 50));
}

/* A stack machine whose program is random, and whose loads and stores go all over its heap. */
static inline u64 interpret(void)
{
	static u64 stack[8], top;
	u64 &value = stack[top % 8];

	switch (next_random() >> 61) {
	case 0: stack[++top % 8] = random_item<u64>(); break;
	case 1: random_item<u64>() = value ^ seed, top--; break;
	case 2: value += stack[(top - 1) % 8]; break;
	case 3: value *= seed | 1; break;
	case 4: value = items<u64>()[(value ^ seed) >> 8 & (count_of<u64>() - 1)]; break;
	case 5: top += value & 1; break;
	case 6: value = serial_work(value, 2); break;
	default: value ^= value >> 5;
	}
	return value;
}

struct Page {
	u32 keys[128];
};

static void fill_pages(void)
{
	for (u64 i = 0; i < count_of<u32>(); i++)
		items<u32>()[i] = i % 128 * 32 + pick(32);
}

CALLED u64 search_pages(void)
{
	for (int level = 0; level < 3; level++) {
		u32 *keys = random_item<Page>().keys;

		seed += std::lower_bound(keys, keys + 128, seed % 4096) - keys;
	}
	return seed;
}

struct Entity {
	u64 flags, health, spare[22];
};

CALLED u64 update_entity(Entity &entity)
{
	if ((entity.flags ^ next_random()) % 4 == 0)
		entity.health += parallel_work(entity.health, 3);
	return entity.health;
}

static inline u64 update_in_order(void)
{
	position = position + 1 < count_of<Entity>() ? position + 1 : 0;
	return update_entity(items<Entity>()[position]);
}

CALLED u64 copy_reply(void)
{
	static char reply[512];

	memcpy(reply, &random_item<Page>(), 100 + pick(300));
	return reply[seed % 64];
}

CALLED u64 log_event(void)
{
	Account &slot = random_item<Account>();

	slot.balance = slot.limit = seed;
	return branchy_work(seed, 1);
}

/* A column of a matrix with rows of `ROW` bytes, at most 4,096 of which are summed in one go. */
template <u64 ROW> LOOP matrix_column(void)
{
	u64 rows = std::max(bytes / ROW, 1UL), total = 0, steps = 0;
	u64 stride = rows < 16 ? LINE : ROW, count = rows < 16 ? 200 : rows;

	for (; steps < 16 * STEPS; steps += count) {
		char *cell = data + (position += 4) % stride;

		for (char *end = cell + count * stride; cell < end; cell += stride)
			total += *(u32 *)cell;
	}
	sink = total;
	return steps;
}

static const struct loop loops[] = {
	{"load_alone", random_bytes, repeat<load_then<serial_work, 0>>},
	{"load_then_branches", random_bytes, repeat<load_then<branchy_work, 3>>},
	{"load_then_many_branches", random_bytes, repeat<load_then<branchy_work, 20>>},
	{"load_then_parallel_work", random_bytes, repeat<load_then<parallel_work, 8>>},
	{"load_then_long_parallel_work", random_bytes, repeat<load_then<parallel_work, 60>>},
	{"load_then_serial_work", random_bytes, repeat<load_then<serial_work, 12>>},
	{"load_then_long_serial_work", random_bytes, repeat<load_then<serial_work, 80>>},
	{"chain_through_branches", random_bytes, repeat<chained_through<branchy_work, 6>>},
	{"chain_through_serial_work", random_bytes, repeat<chained_through<serial_work, 10>>},
	{"prefetch_then_branches", random_bytes, repeat<prefetched<4>>},
	{"prefetch_then_little_work", random_bytes, repeat<prefetched_inline<2>>},
	{"prefetch_then_much_work", random_bytes, repeat<prefetched_inline<24>>},
	{"hash_map", fill_sessions, repeat<touch_session>},
	{"ordered_map", fill_indexes, repeat<search_index>},
	{"virtual_calls", fill_shapes, repeat<measure_shape>},
	{"transfers", random_bytes, repeat<transfer>},
	{"lru_list", link_entries, repeat<move_to_front>},
	{"string_comparison", fill_names, repeat<compare_names>},
	{"formatting", fill_names, repeat<format_name>},
	{"interpreter", random_bytes, repeat<interpret>},
	{"b_tree_pages", fill_pages, repeat<search_pages>},
	{"entities_in_order", random_bytes, repeat<update_in_order>},
	{"small_copies", random_bytes, repeat<copy_reply>},
	{"stores_behind_calls", random_bytes, repeat<log_event>},
	{"columns_of_4096_bytes", random_bytes, matrix_column<4096>},
	{"columns_of_20000_bytes", random_bytes, matrix_column<20000>},
	{NULL},
};

int main(int argc, char **argv)
{
	return serve(loops, argc, argv);
}
