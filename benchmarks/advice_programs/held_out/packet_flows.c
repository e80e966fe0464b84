/* Finds the flow of each packet in a burst, and signs the packet with that flow's key. */
#include "../driver.h"

#define FLOWS (6 * 1000 * 1000)
#define PACKETS 400000

struct flow {
	uint64_t key, bytes, packets, last_seen;
};

struct packet {
	uint32_t flow_id, length;
};

static struct flow *flows;
static struct packet *burst;

static void prepare(void)
{
	flows = malloc(FLOWS * sizeof(*flows));
	burst = malloc(PACKETS * sizeof(*burst));
	for (int i = 0; i < FLOWS; i++)
		flows[i] = (struct flow){ .key = next_random() };
	for (int i = 0; i < PACKETS; i++)
		burst[i] = (struct packet){ next_random() % FLOWS, 64 + next_random() % 1400 };
}

static uint64_t sign(uint64_t key, uint32_t length)
{
	for (int rounds = 8 + key % 16; rounds; rounds--)
		key = (key ^ key >> 29) * 0x9e3779b97f4a7c15 + length;
	return key;
}

static uint64_t pass(void)
{
	uint64_t signatures = 0;

	for (int i = 0; i < PACKETS; i++) {
		struct flow *flow = &flows[burst[i].flow_id];

#if AFTER
		if (i + 8 < PACKETS)
			__builtin_prefetch(&flows[burst[i + 8].flow_id]);
#endif
		signatures ^= sign(flow->key, burst[i].length); // expect: missing_prefetch
		flow->bytes += burst[i].length; // expect: missing_prefetch
		flow->packets++;
		flow->last_seen = i;
	}
	return signatures;
}
