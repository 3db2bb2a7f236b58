//! Copies of a checkpoint, in stores of their own.

use crate::support::*;

#[test]
fn a_fork_stands_alone_names_its_parent_and_does_not_fence_it() -> Result<()> {
    let (directory, child) = (tempdir()?, Store::memory());
    let parent = Store::open(&directory)?;
    let mut run = start(writer(&parent));
    run.save(&Model::at(1))?;
    let second = run.save_with(&Model::at(2), &SaveOptions::new().label("warm"))?;
    let before = files(&directory);
    let fork = parent.head()?.unwrap().fork(&child, &ImportOptions::new().experiment("child"))?;
    assert!(files(&directory) == before);
    run.save(&Model::at(3))?;
    directory.close()?;

    assert_eq!((fork.checkpoint.step, fork.checkpoint.label.as_deref()), (2, Some("warm")));
    assert_eq!(child.head()?.unwrap().describe().origin.unwrap().parent, Some(second.id));
    let mut model = Model::blank();
    let mut more = Components::extending(&mut model).with("extra", Value(0));
    fails(Checkpointer::new(&child, "child").resume(&mut more), ErrorKind::Mismatch, "extra");
    drop(more);
    Checkpointer::new(&child, "child").resume(&mut model)?;
    assert_eq!(model.whole_step(), 2);
    Ok(())
}

#[test]
fn a_fork_leaves_a_store_that_a_run_has_claimed_alone() -> Result<()> {
    let (taken, head) = (Store::memory(), saved(&mut Model::at(1)));
    let mut run = start(writer(&taken));
    fails(head.fork(&taken, &ImportOptions::new()), ErrorKind::InvalidInput, "taken by a run");
    run.save(&Model::at(5))?;
    head.fork(&taken, &ImportOptions::new().replace())?;
    fails(run.save(&Model::at(6)), ErrorKind::Fenced, "took over");
    assert_eq!(steps(taken.list()?), [5, 1]);
    Ok(())
}

#[test]
fn weights_alone_fit_a_program_that_ties_them_and_has_more() -> Result<()> {
    let (store, ones, live) =
        (Store::memory(), Tensor::ones(2, DType::F32, CPU)?, Var::zeros(2, DType::F32, CPU)?);
    let mut source =
        Components::new().with("model", Tensors(vec![("a", ones)])).with("old", Value(1));
    saved(&mut source).fork(&store, &ImportOptions::new().weights_only())?;
    let tied = Tensors(vec![("a", live.as_tensor().clone()), ("b", live.as_tensor().clone())]);
    let run =
        writer(&store).resume(&mut Components::new().with("model", tied).with("new", Value(2)))?;
    assert_eq!(
        (values(&live), &run.resumed().unwrap().report.missing[..]),
        (vec![1.; 2], &["new".into()][..])
    );
    Ok(())
}
