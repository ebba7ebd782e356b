//! The collectives of cudarc's `nccl` module. `icclrun` starts this in an empty directory.

use std::ffi::c_char;
use std::time::Duration;
use std::{env, fs, thread};

use cudarc::driver::{CudaContext, CudaSlice};
use cudarc::nccl::{Comm, Id, ReduceOp, group_end, group_start};

const BLOCK: usize = 50_000;

/// Returns the unique id that rank 0 creates.
fn shared_id(rank: usize) -> Id {
    if rank == 0 {
        fs::write("draft", Id::new().unwrap().internal().map(|byte| byte as u8)).unwrap();
        fs::rename("draft", "id").unwrap();
    }
    while !fs::exists("id").unwrap() {
        thread::sleep(Duration::from_millis(10));
    }
    let bytes: [u8; 128] = fs::read("id").unwrap().try_into().unwrap();
    Id::uninit(bytes.map(|byte| byte as c_char))
}

fn main() {
    let [rank, size] = ["RANK", "WORLD_SIZE"].map(|it| env::var(it).unwrap().parse().unwrap());
    let stream = CudaContext::new(0).unwrap().default_stream();
    let comm = Comm::from_rank(stream.clone(), rank, size, shared_id(rank)).unwrap();

    let count = size * BLOCK;
    let value = |rank: usize, index: usize| ((rank * count + index) % 31) as f32;
    let sum = |index| (0..size).map(|rank| value(rank, index)).sum::<f32>();
    let own = stream.clone_htod(&Vec::from_iter((0..count).map(|it| value(rank, it)))).unwrap();
    let zeros = |len| stream.clone_htod(&vec![0.0_f32; len]).unwrap();
    let mut compared = 0;
    let mut compare = |name: &str, found: &CudaSlice<f32>, wanted: &dyn Fn(usize) -> f32| {
        let found = stream.clone_dtoh(found).unwrap();
        stream.synchronize().unwrap();
        assert!(
            found.iter().enumerate().all(|(index, &it)| it == wanted(index)),
            "{name} is wrong"
        );
        compared += 1;
    };

    let (mut out, mut block, mut all) = (zeros(count), zeros(BLOCK), zeros(size * count));
    comm.all_reduce(&own, &mut out, &ReduceOp::Sum).unwrap();
    compare("all_reduce", &out, &sum);
    comm.broadcast((rank == 1).then_some(&own), &mut out, 1).unwrap();
    compare("broadcast", &out, &|index| value(1, index));
    comm.reduce(&own, (rank == 0).then_some(&mut out), &ReduceOp::Sum, 0).unwrap();
    compare("reduce", &out, &|index| if rank == 0 { sum(index) } else { value(1, index) });
    comm.all_gather(&own, &mut all).unwrap();
    compare("all_gather", &all, &|index| value(0, index));
    comm.reduce_scatter(&own, &mut block, &ReduceOp::Avg).unwrap();
    compare("reduce_scatter", &block, &|index| sum(rank * BLOCK + index) / size as f32);

    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    group_start().unwrap();
    comm.send(&own, right as i32).unwrap();
    comm.recv(&mut out, left as i32).unwrap();
    group_end().unwrap();
    compare("send and recv", &out, &|index| value(left, index));

    // Dropping a `Comm` aborts it. Rank 0 does so as soon as it has sent.
    comm.broadcast((rank == 0).then_some(&own), &mut out, 0).unwrap();
    stream.synchronize().unwrap();
    drop(comm);
    compare("the last call before the abort", &out, &|index| value(0, index));
    if rank == 0 {
        println!("result: {compared} results are right");
    }
}
