//! A store that syvain-training-utils itself wrote.

use std::{env, fs};

use serde_json::{Value as Json, from_value};

use crate::*;

fn tensor(values: &Json, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_vec(from_value::<Vec<f32>>(values.clone())?, shape, CPU)?)
}

fn assert_exact(found: &Tensor, expected: &Json) -> Result<()> {
    assert_eq!(found.dims(), from_value::<Vec<usize>>(expected["shape"].clone())?);
    assert_eq!(
        distance(&found.to_dtype(DType::F32)?, &tensor(&expected["values"], found.dims())?)?,
        0.
    );
    Ok(())
}

#[test]
#[ignore = "needs REKINDLE_CORPUS"]
fn corpus_store_imports_exactly_and_goes_on_as_pytorch_did() -> Result<()> {
    let root = Path::new(&env::var("REKINDLE_CORPUS")?).join("torch/syvain_store");
    let expected: Json = serde_json::from_slice(&fs::read(root.join("expected.json"))?)?;
    let source = Source::open(root.join("models/tiny-mlp"))?;
    fails(import(source.clone()), ErrorKind::InvalidInput, "only by index");
    let name = |index: usize| expected["optimizer"]["index_to_name"][index.to_string()].as_str();
    let names = Vec::from_iter((0..).map_while(name).map(String::from));
    let (store, _) = import(source.parameter_names(&names))?;

    let head = store.head()?.unwrap();
    let (weights, moments) = (head.tensors("model", CPU)?, head.tensors("optimizer", CPU)?);
    assert_eq!(weights.len(), expected["model"].as_object().unwrap().len());
    let params = Params::seeded(0, CPU);
    params.tie("head.weight", "embed.weight")?;
    params.allow_missing_gradients(|_| true);
    for (name, found) in &weights {
        assert_exact(found, &expected["model"][name])?;
        if found.dtype().is_float() {
            params.builder().get(found.shape(), name)?;
        }
    }
    for (index, state) in expected["optimizer"]["state"].as_object().unwrap() {
        for moment in ["exp_avg", "exp_avg_sq"] {
            assert_exact(
                &moments[&format!("{}.{moment}", names[index.parse::<usize>()?])],
                &state[moment],
            )?;
        }
    }

    let config = |lr, decay| AdamConfig::new(lr).betas(0.9, 0.95).weight_decay(decay);
    let matrices =
        Group::new("matrices", config(0.01, 0.1), move |name| names[..3].iter().any(|n| n == name));
    let optimizer = AdamW::with_groups(&params, config(0.005, 0.), [matrices])?;
    let schedule = Schedule::linear(0.1, 1., 3).then_at(3, Schedule::cosine(17, 1e-4));
    let mut state =
        TrainingState::new(params.clone(), optimizer, Rng::seeded(0)).with_scheduler(schedule);
    Checkpointer::new(&store, "seed").resume(&mut state)?;
    for step in expected["continuation"].as_array().unwrap() {
        let mut gradients = Gradients::default();
        for (name, values) in step["grads"].as_object().unwrap() {
            let parameter = params.get(name).unwrap();
            gradients.insert(name, &parameter, &tensor(values, parameter.dims())?)?;
        }
        state.apply_gradients(gradients, 0.)?;
        for (name, values) in step["params_after"].as_object().unwrap() {
            let parameter = params.get(name).unwrap();
            assert!(distance(&parameter, &tensor(values, parameter.dims())?)? < 1e-5, "{name}");
        }
    }
    assert_eq!(state.step(), 8);
    Ok(())
}
