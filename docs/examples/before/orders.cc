// Sums 500,000 orders, many times. The program of docs/tutorial.md, before its fix.
#include <cstdio>
#include <list>
#include <random>

struct Order {
    long customer;
    long cents;
};

__attribute__((noinline)) long revenue(const std::list<Order> &orders) {
    long total = 0;
    for (const Order &order : orders)
        total += order.cents;
    return total;
}

int main() {
    std::minstd_rand random;
    std::list<Order> orders;
    for (long i = 0; i < 500000; i++)
        orders.push_back({long(random()), i % 1000});
    orders.sort([](auto &a, auto &b) { return a.customer < b.customer; });
    long total = 0;
    for (int day = 0; day < 50; day++) {
        orders.front().cents++;
        total += revenue(orders);
    }
    std::printf("%ld\n", total);
}
