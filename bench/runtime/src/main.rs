//! One rank of the two of the runtime benchmark. `bench/runtime/run` builds and starts it.

mod beside;
mod forms;
mod shared;

use anyhow::{Result, bail};

/// Two ways to do one thing, timed in turns so that both meet the same state of the machine.
struct Comparison {
    /// Nanoseconds for each operation: the way that is judged, and the way that it is held against.
    pairs: Vec<[f64; 2]>,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Comparison {
    /// Times `way(0)` and `way(1)`, which take turns at going first. One more round warms up.
    fn of(rounds: usize, mut way: impl FnMut(usize) -> Result<f64>) -> Result<Self> {
        let mut pairs = vec![[0.0; 2]; rounds + 1];
        for (round, pair) in pairs.iter_mut().enumerate() {
            for index in [round % 2, 1 - round % 2] {
                pair[index] = way(index)?;
            }
        }
        Ok(Self { pairs: pairs.split_off(1) })
    }

    /// Prints both medians, and the median of each round's ratio of speeds.
    fn print(&self, test: &str, against: &str, target: Option<f64>) {
        let [ours, theirs] = [0, 1].map(|way| median(self.pairs.iter().map(|pair| pair[way])));
        let speed = median(self.pairs.iter().map(|[ours, theirs]| theirs / ours));
        let verdict = match target {
            Some(target) if speed >= target => format!("{target:6.2}  met"),
            Some(target) => format!("{target:6.2}  MISSED"),
            None => format!("{:>6}", "-"),
        };
        println!("{test:<28} {ours:>9.1}  {against:<14} {theirs:>9.1} {speed:>6.2} {verdict}");
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["beside", name, twin] => beside::run(name, twin),
        ["forms", library] => forms::run(library),
        ["shared"] => shared::run(),
        _ => {
            bail!("usage: photon-runtime-bench beside NAME TWIN_LIBRARY | forms C_LIBRARY | shared")
        }
    }
}
