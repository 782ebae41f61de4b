from tests.methods.contract import Contract

CONTRACT = Contract(no_op=True)
