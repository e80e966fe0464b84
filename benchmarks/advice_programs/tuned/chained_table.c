/* Finds sessions in a hash table whose buckets are linked lists.
 * expect remedy: open addressing
 * also present: missing_prefetch
 */
#include "../driver.h"

#define SESSIONS 4000000
#define BITS (AFTER ? 23 : 21)

static uint64_t key_of(uint64_t number) { return (number + 1) * 0xd6e8feb86659fd93; }
static size_t hash(uint64_t key) { return (key ^ key >> 29) * 0x9e3779b97f4a7c15 >> (64 - BITS); }

#if AFTER
static struct session {
	uint64_t key, bytes;
} slots[1 << BITS];

static struct session *find(uint64_t key)
{
	size_t at = hash(key);

	while (slots[at].key && slots[at].key != key)
		at = (at + 1) % (1 << BITS);
	return &slots[at];
}

static void insert(uint64_t key, uint64_t bytes) { *find(key) = (struct session){key, bytes}; }
#else
static struct session {
	struct session *next;
	uint64_t key, bytes;
} *buckets[1 << BITS];

static struct session *find(uint64_t key)
{
	struct session *session = buckets[hash(key)]; // expect: pointer_chasing

	while (session && session->key != key) // expect: pointer_chasing
		session = session->next; // expect: pointer_chasing
	return session;
}

static void insert(uint64_t key, uint64_t bytes)
{
	struct session *session = malloc(sizeof(*session));

	*session = (struct session){buckets[hash(key)], key, bytes};
	buckets[hash(key)] = session;
}
#endif

static void prepare(void)
{
	for (int i = 0; i < SESSIONS; i++)
		insert(key_of(i), i);
}

static uint64_t pass(void)
{
	uint64_t total = 0;

	for (int i = 0; i < 500000; i++)
		total += find(key_of(next_random() % SESSIONS))->bytes;
	return total;
}
