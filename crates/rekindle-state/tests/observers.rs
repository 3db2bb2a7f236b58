//! Observers of metrics, which may record in their turn.

use std::sync::mpsc;

use rekindle_state::{Change, Error, Metrics, Result};

/// The names and values that an observer hears from now on.
fn listen(metrics: &Metrics) -> mpsc::Receiver<(String, f64)> {
    let (sender, heard) = mpsc::channel();
    metrics.observe(move |change| {
        if let Change::Value { name, value, .. } = change {
            sender.send((name.to_owned(), value)).unwrap();
        }
        Ok(())
    });
    heard
}

#[test]
fn a_derived_value_is_heard_after_the_one_that_it_comes_from() -> Result<()> {
    let metrics = Metrics::new();
    let deriving = metrics.clone();
    metrics.observe(move |change| match change {
        Change::Value { step, name: "loss", value } => deriving.record(step, "double", 2. * value),
        _ => Ok(()),
    });
    let heard = listen(&metrics);
    metrics.record(1, "loss", 3.)?;
    assert_eq!(Vec::from_iter(heard.try_iter()), [("loss".into(), 3.), ("double".into(), 6.)]);
    Ok(())
}

#[test]
fn an_observer_that_answers_its_own_values_gets_an_error() {
    let metrics = Metrics::new();
    let echoing = metrics.clone();
    metrics.observe(move |_| echoing.record(1, "echo", 0.));
    let message = metrics.record(1, "loss", 3.).unwrap_err().to_string();
    assert!(message.contains("its own values"), "{message}");
}

#[test]
fn one_that_fails_keeps_nothing_from_the_others() {
    let metrics = Metrics::new();
    metrics.observe(|_| Err(Error::invalid("the dashboard", "is down")));
    let heard = listen(&metrics);
    assert!(metrics.record(1, "loss", 3.).is_err());
    assert_eq!(heard.try_iter().count(), 1);
}
