// Each marked line causes at least 64 page faults, in the standard library's code.
use std::collections::BTreeMap;

#[inline(never)]
fn fill(values: &mut Vec<u64>, count: u64) {
    values.extend(0..count); // MARK collections::fill
}

#[inline(never)]
fn index_orders(orders: &mut BTreeMap<u64, u64>) {
    for id in 0..30_000 {
        orders.insert(id, id); // MARK collections::index_orders
    }
}

#[inline(never)]
fn copy(to: &mut Vec<u64>, from: &[u64]) {
    to.extend_from_slice(from); // MARK collections::copy
}

fn main() {
    let (mut values, mut copied, mut orders) = (Vec::new(), Vec::new(), BTreeMap::new());
    fill(&mut values, 40_000 * std::env::args().count() as u64);
    index_orders(&mut orders);
    copy(&mut copied, &values);
    assert!(copied[7] == orders[&7]);
}
