// Each marked line causes at least 64 page faults, in the standard library's code or inside it.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <vector>

constexpr long kPages = 64, kWords = 512;

template <class T> T *fresh()
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    return static_cast<T *>(mmap(0, kPages * 4096, PROT_READ | PROT_WRITE, flags, -1, 0));
}

[[gnu::noinline]] void count_hits(std::atomic<long> *hits)
{
    for (long page = 0; page < kPages; page++)
        hits[page * kWords].fetch_add(1); // MARK count_hits
}

namespace shop {
[[gnu::noinline]] long index_orders(std::map<long, long> &orders)
{
    for (long id = 0; id < 8000; id++)
        orders[id] = id; // MARK shop::index_orders
    return orders.size();
}
}

// The comparison is the user's code, although it is inlined into a function of the library.
struct ByPrice {
    const volatile long *prices;
    bool operator()(long one, long other) const
    {
        return prices[one * kWords] < prices[other * kWords]; // MARK ByPrice::operator()
    }
};

int main()
{
    count_hits(fresh<std::atomic<long>>());
    std::map<long, long> orders;
    std::vector<long> ids;
    for (long id = shop::index_orders(orders) % 2; id < kPages; id++)
        ids.push_back(id);
    std::sort(ids.begin(), ids.end(), ByPrice{fresh<long>()});
}
