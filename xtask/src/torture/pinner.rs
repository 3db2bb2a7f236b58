//! Someone who pins and prunes while trainers come and go.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use fastrand::Rng;

use super::Place;

/// Runs `work` with a pinner beside it, and returns how many pins held.
pub fn beside(place: &Place, mut rng: Rng, work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let is_over = AtomicBool::new(false);
    let meddle = || {
        let mut pins = 0;
        while !is_over.load(Relaxed) {
            pins += usize::from(pin_for_a_while(place, &mut rng)?);
            thread::sleep(Duration::from_millis(rng.u64(..50)));
        }
        Ok(pins)
    };
    thread::scope(|scope| {
        let pinner = scope.spawn(meddle);
        let worked = work();
        is_over.store(true, Relaxed);
        worked.and(pinner.join().map_err(|_| anyhow!("the pinner panicked"))?)
    })
}

fn pin_for_a_while(place: &Place, rng: &mut Rng) -> Result<bool> {
    let Some((id, _)) = rng.choice(place.checkpoints()?) else { return Ok(false) };
    let pick = format!("@{id}");
    if let Err(error) = place.rekindle("pin", &pick) {
        let came_late = ["has been dropped", "has no checkpoint"];
        return if came_late.iter().any(|text| error.to_string().contains(text)) {
            Ok(false)
        } else {
            Err(error)
        };
    }
    if rng.bool() {
        place.rekindle("prune --keep-last 1", "")?;
    }
    thread::sleep(Duration::from_millis(rng.u64(..200)));
    place.rekindle("verify", &pick)?;
    place.rekindle("pin --undo", &pick).map(|_| true)
}
