use serde_json::Value as Json;

use super::*;

fn curve(case: &Json) -> Schedule {
    let args = &case["args"];
    let (float, int) =
        (|key: &str| args[key].as_f64().unwrap(), |key: &str| args[key].as_u64().unwrap());
    let milestones = || numbers(&args["milestones"]).into_iter().map(|milestone| milestone as u64);
    match case["scheduler"].as_str().unwrap() {
        "LinearLR" => {
            Schedule::linear(float("start_factor"), float("end_factor"), int("total_iters"))
        }
        "CosineAnnealingLR" => Schedule::cosine(int("T_max"), float("eta_min")),
        "CosineAnnealingWarmRestarts" => {
            Schedule::warm_restarts(int("T_0"), int("T_mult"), float("eta_min"))
        }
        "StepLR" => Schedule::step(int("step_size"), float("gamma")),
        "MultiStepLR" => Schedule::multi_step(milestones(), float("gamma")),
        "ExponentialLR" => Schedule::exponential(float("gamma")),
        "PolynomialLR" => Schedule::polynomial(int("total_iters"), float("power")),
        "SequentialLR" => curve(&args["schedulers"][0])
            .then_at(milestones().next().unwrap(), curve(&args["schedulers"][1])),
        other => panic!("no schedule stands for {other}"),
    }
}

fn scheduler(case: &Json) -> Box<dyn Scheduler> {
    let args = &case["args"];
    let (float, int) =
        (|key: &str| args[key].as_f64().unwrap(), |key: &str| args[key].as_u64().unwrap());
    match case["scheduler"].as_str().unwrap() {
        "OneCycleLR" => Box::new(
            OneCycle::new(int("total_steps"))
                .pct_start(float("pct_start"))
                .div_factors(float("div_factor"), float("final_div_factor"))
                .linear(args["anneal_strategy"] == "linear")
                .three_phase(args["three_phase"] == true)
                .momentum_range(Some((float("base_momentum"), float("max_momentum")))),
        ),
        "ReduceLROnPlateau" => {
            let plateau =
                if args["mode"] == "min" { Plateau::minimizing() } else { Plateau::maximizing() };
            let threshold = if args["threshold_mode"] == "rel" {
                Plateau::relative_threshold
            } else {
                Plateau::absolute_threshold
            };
            let plateau = threshold(plateau, float("threshold"))
                .factor(float("factor"))
                .min_lr(float("min_lr"));
            Box::new(plateau.patience(int("patience")).cooldown(int("cooldown")))
        }
        _ => Box::new(curve(case)),
    }
}

#[test]
fn rates_match_pytorch() {
    let fixture: Json = serde_json::from_str(include_str!("../fixtures/schedules.json")).unwrap();
    let cases = fixture["cases"].as_object().unwrap();
    assert_eq!(cases.len(), 12);
    for (name, case) in cases {
        let (mut scheduler, mut lr, mut momentum) = (scheduler(case), Vec::new(), Vec::new());
        for step in 0..fixture["steps"].as_u64().unwrap() {
            lr.push(scheduler.lr(step, fixture["base_lr"].as_f64().unwrap()));
            momentum.push(scheduler.momentum(step, 0.5));
            case["metrics"][step as usize]
                .as_f64()
                .into_iter()
                .for_each(|metric| scheduler.observe(metric));
        }
        assert_close(&lr, &numbers(&case["lr"]), 1e-12, name);
        assert_close(
            &momentum,
            &case.get("momentum").map_or(vec![0.5; lr.len()], numbers),
            1e-12,
            name,
        );
    }
}

#[test]
fn warmup_cosine_rises_falls_and_stays() {
    let schedule = Schedule::warmup_cosine(2, 4, 0.2);
    assert_close(
        &[0, 1, 2, 3, 4, 99].map(|step| schedule.lr(step, 1.)),
        &[0.5, 1., 1., 0.6, 0.2, 0.2],
        1e-12,
        "",
    );
}

#[test]
fn zero_lengths_and_huge_steps_give_finite_rates() {
    let schedulers: [&dyn Scheduler; 7] = [
        &Schedule::warmup_cosine(0, 0, 0.),
        &Schedule::linear(0., 1., 0),
        &Schedule::cosine(0, 0.),
        &Schedule::warm_restarts(0, 2, 0.),
        &Schedule::step(0, 0.5),
        &Schedule::polynomial(0, 2.),
        &OneCycle::new(0),
    ];
    for (scheduler, step) in
        schedulers.iter().flat_map(|scheduler| [(scheduler, 0), (scheduler, u64::MAX)])
    {
        assert!((0.0..=1.).contains(&scheduler.lr(step, 1.)));
    }
}

#[test]
fn warmup_stable_decay_rises_stays_and_falls() {
    let schedule = Schedule::warmup_stable_decay(2, 3, 4, 0.2);
    let found = Vec::from_iter((0..11).map(|step| schedule.lr(step, 1.)));
    assert_close(&found, &[0.5, 1., 1., 1., 1., 1., 0.8, 0.6, 0.4, 0.2, 0.2], 1e-12, "lr");
}
